"""Models of transformers and adapters of peft, in and out."""
