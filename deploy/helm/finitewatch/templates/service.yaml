{{- /* In a cluster the first Service selects the collectors, so jobs send to the same name in either mode. */}}
{{- range $role := .Values.cluster.enabled | ternary (list "collector" "worker") (list "") }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "finitewatch.name" $ }}{{ if eq $role "worker" }}-worker{{ end }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "finitewatch.labels" $ | nindent 4 }}
  {{- with $.Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $.Values.service.type }}
  {{- if not $role }}
  # A daemon with a full disk is not ready, but it must stay reachable to report why.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "finitewatch.selector" $ | nindent 4 }}
    {{- with $role }}
    app.kubernetes.io/component: {{ . }}
    {{- end }}
  ports:
    {{- if ne $role "worker" }}
    - {name: records, port: 19410, targetPort: records}
    {{- end }}
    - {name: http, port: 19411, targetPort: http}
{{- end }}
