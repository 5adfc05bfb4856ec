"""The calling side of Plait's own protocol, for clients and for servers that call each other."""
