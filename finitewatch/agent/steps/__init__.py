"""What a step is, and which evidence is the origin of a fault. It imports no framework."""
