# Values for production-stack's own chart: its router alone, in front of every release of our chart in the namespace.
servingEngineSpec:
  enableEngine: false
routerSpec:
  extraArgs: [--k8s-label-selector, app.kubernetes.io/name=tokensieve, --k8s-port, "8080"]
