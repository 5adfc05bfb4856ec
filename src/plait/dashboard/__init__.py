"""A server's HTTP port: the dashboard, /metrics, /healthz and /readyz.

Only `service` and what it imports are loaded when a server starts. The rest waits for its first request.
"""
