# Sends a Gateway's traffic to the pods of a release named llm. The Gateway and the endpoint picker must exist.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: llm
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tokensieve
      app.kubernetes.io/instance: llm
  # The Gateway dials each pod on this port, and the picker reads the engine's metrics there.
  # Every port listed gets traffic, so leave the engine's out.
  targetPorts:
    - number: 8080
  endpointPickerRef:
    name: llm-epp # the picker's Service
    port: {number: 9002}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: llm
spec:
  parentRefs:
    - name: inference-gateway # your Gateway
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: llm}
      # No limit: a Gateway's own default may cut a long stream.
      timeouts: {request: 0s}
