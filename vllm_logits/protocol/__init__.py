"""The wire formats and error codes that server and client share."""
