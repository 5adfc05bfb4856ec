"""Sends three days of sample orders. It is a plain Kafka producer, and knows nothing of Plait."""

import json
import os
from datetime import UTC, datetime, timedelta

from kafka import KafkaProducer

PRICES = {"coffee": 350, "scone": 275, "tea": 300}  # in cents
OPENING = datetime(2026, 3, 2, tzinfo=UTC)

producer = KafkaProducer(bootstrap_servers=os.environ.get("PLAIT_SERVER", "127.0.0.1:9092").split(","))
sent = []
for hour in range(72):
    for product, cents in PRICES.items():
        order = {"at": (OPENING + timedelta(hours=hour)).isoformat(), "product": product, "cents": cents}
        sent.append(producer.send("orders", key=product.encode(), value=json.dumps(order).encode()))
for future in sent:
    future.get(timeout=30)  # raises if that order was not stored
producer.close()
print(f"sent {len(sent)} orders")
