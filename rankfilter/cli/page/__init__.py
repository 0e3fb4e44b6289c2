"""The parts of the page that `rankfilter report` writes."""
