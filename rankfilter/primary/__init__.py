"""Work that one rank does for the whole job, node or role."""
