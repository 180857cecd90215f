"""One module for each format. Each takes an `ExportedModel`, and the staging folder that has its configs."""
