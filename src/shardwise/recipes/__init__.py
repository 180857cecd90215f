"""Each command's job. A request checks what the user asked for, and makes the job that every rank runs."""
