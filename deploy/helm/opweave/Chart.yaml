apiVersion: v2
name: opweave
description: A batching model server, over HTTP and gRPC
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
