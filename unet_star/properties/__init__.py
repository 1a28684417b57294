"""What is asked of a network, as numbered questions and the goals that would answer them."""
