"""The HTTP server. Each dialect turns its body into one Request, and the events into its own reply."""
