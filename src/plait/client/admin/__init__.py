"""Administration. Each function here is a method of both clients, which supply the session."""
