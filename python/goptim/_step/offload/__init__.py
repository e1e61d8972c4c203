"""Steps the weights of an accelerator on the CPU, where their state lives. docs/offload.md describes it."""
