"""What the text of a log can mean: the known messages and secrets, and the numbers and colours in a line."""
