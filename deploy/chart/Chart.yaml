apiVersion: v2
name: tokensieve
description: tokensieve, in one pod with vLLM or alone in front of an upstream
type: application
version: 0.2.0
appVersion: 0.2.0
# The shutdown order relies on restartable init containers.
kubeVersion: ">=1.29.0-0"
