"""From the nodes of a step to kernel bodies, and from those to scheduled IR."""
