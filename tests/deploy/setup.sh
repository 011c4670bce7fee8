#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")/../.."
.ci/install kubernetes kubernetes-server kubernetes-client etcd kubernetes-helm docker-compose
.ci/install prometheus prometheus
