"""What has changed between two captures or jobs."""
