"""Speed, accuracy and scale, measured. docs/ has the commands and the figures."""
