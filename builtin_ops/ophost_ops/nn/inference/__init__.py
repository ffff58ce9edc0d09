"""The passes that rewrite convolutional networks for inference, and the operators that they use."""
