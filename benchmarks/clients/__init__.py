"""The workloads: one module for each client library, each loaded only in its own process."""

PLAIT = "plait_log:PlaitClient"
CONFLUENT = "confluent:ConfluentClient"
JAVA = "kafka_java:JavaClient"
REDIS = "redis_streams:RedisClient"
ETCD = "etcd_swaps:EtcdClient"
NATS = "jetstream:NatsClient"
