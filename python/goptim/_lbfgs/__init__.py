"""LBFGS, which has no rows and no rule, and so shares nothing with the other optimizers' step."""
