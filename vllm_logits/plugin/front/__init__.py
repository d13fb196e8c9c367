"""In the front process: admits a request, and assembles the rows that come back."""
