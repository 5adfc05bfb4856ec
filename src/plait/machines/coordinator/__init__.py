"""The machine of consumer groups and of Kafka's transactional producers.

They share one, so a single command commits a transaction's records and its offsets.
"""
