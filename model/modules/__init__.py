"""The `nn.Module`s of the policy, its teachers and its predictors."""
