"""From a policy, an `injection_policy` or a `tp_plan` to the plan by which a model is split."""
