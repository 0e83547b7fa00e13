{{- if .Values.cluster.enabled }}
{{- range $role := list "collector" "worker" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "finitewatch.name" $ }}-{{ $role }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "finitewatch.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
spec:
  replicas: {{ get $.Values.cluster (print $role "s") }}
  selector:
    matchLabels:
      {{- include "finitewatch.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    {{- include "finitewatch.pod" (dict "root" $ "role" $role) | trim | nindent 4 }}
{{- end }}
{{- end }}
