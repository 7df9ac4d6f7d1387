apiVersion: v2
name: tokenwire
description: An LLM inference service, as stateless frontends over GPU or CPU backends
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
