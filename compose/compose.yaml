# A simulated market on a Kafka topic, and a tap on it: `docker compose up` in this folder.
# From the host, the topic is kafka://127.0.0.1:9092/market.
name: pit-replay

x-pit-replay: &pit-replay
  build:
    context: ..
    dockerfile: compose/Dockerfile
  init: true
  restart: unless-stopped

x-after-kafka: &after-kafka
  kafka:
    condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka:/var/lib/kafka/data
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,SERVICES://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,SERVICES://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,SERVICES:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: SERVICES
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      start_period: 60s
      start_interval: 3s
      interval: 60s

  recorder:
    <<: *pit-replay
    command: [ingest, live, --simulate]
    volumes:
      - data:/data

  publisher:
    <<: *pit-replay
    command: [replay, publish, "kafka://kafka:19092/market", --from, "2000-01-01", --follow]
    depends_on: *after-kafka
    volumes:
      - data:/data

  tap:
    <<: *pit-replay
    command: [replay, tap, "kafka://kafka:19092/market"]
    depends_on: *after-kafka

volumes:
  kafka:
  data:
