"""What the readers of AMD's profilers share."""
