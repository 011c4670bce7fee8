# Values for production-stack's own chart, once patch.yaml is on every engine Deployment of the release.
servingEngineSpec:
  # The same as in patch.yaml. The stack's default starts a full set of new pods first.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
routerSpec:
  # The router dials each pod on this port. Its default, 8000, is the engine.
  extraArgs: [--k8s-port, "8080"]
