"""When and how a step's all-gathers and reduce-scatters are launched."""
