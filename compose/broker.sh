#!/usr/bin/env bash
# Runs one Apache Kafka node on loopback, in the foreground, without Docker. It needs Java and Maven.
#
#   compose/broker.sh DIRECTORY [PORT [CONTROLLER_PORT [PROPERTY=VALUE...]]]
#
# DIRECTORY keeps the topics, so a second run on it is a restart. $KAFKA_FORMAT_OPTIONS, such as --add-scram=...,
# apply when it is first formatted.
set -euo pipefail

directory=${1:?usage: broker.sh DIRECTORY [PORT [CONTROLLER_PORT [PROPERTY=VALUE...]]]}
port=${2:-9092}
controller_port=${3:-$((port + 1))}
mkdir -p "$directory"
directory=$(cd "$directory" && pwd)

if [[ ! -s $directory/classpath ]]; then
  mvn --quiet --batch-mode --file "$(dirname "$0")/pom.xml" \
    dependency:build-classpath -Dmdep.outputFile="$directory/classpath"
fi

# Of two lines for one property, the later counts.
printf '%s\n' \
  process.roles=broker,controller \
  node.id=1 \
  "listeners=PLAINTEXT://127.0.0.1:$port,CONTROLLER://127.0.0.1:$controller_port" \
  controller.listener.names=CONTROLLER \
  "controller.quorum.voters=1@127.0.0.1:$controller_port" \
  "log.dirs=$directory/data" \
  log.cleaner.dedupe.buffer.size=8388608 \
  group.initial.rebalance.delay.ms=0 \
  offsets.topic.num.partitions=1 \
  offsets.topic.replication.factor=1 \
  transaction.state.log.num.partitions=1 \
  transaction.state.log.replication.factor=1 \
  transaction.state.log.min.isr=1 \
  "${@:4}" >"$directory/server.properties"

java=(
  java "-Xmx${KAFKA_HEAP:-384m}" -XX:+UseSerialGC -XX:TieredStopAtLevel=1
  -Dorg.slf4j.simpleLogger.defaultLogLevel=warn -classpath "$(<"$directory/classpath")"
)
if [[ ! -e $directory/data/meta.properties ]]; then
  read -ra format_options <<<"${KAFKA_FORMAT_OPTIONS:-}"
  "${java[@]}" kafka.tools.StorageTool format --cluster-id cGl0LXJlcGxheS1rYWZrYQ \
    --config "$directory/server.properties" "${format_options[@]}"
fi
exec "${java[@]}" kafka.Kafka "$directory/server.properties"
