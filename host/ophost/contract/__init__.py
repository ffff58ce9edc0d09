"""What an operator's author writes against, and the plans that hold an operator to it."""
