"""Bridges to other libraries: transformers, peft, DeepSpeed and DTensor."""
