{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "finitewatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finitewatch.labels" . | nindent 4 }}
    {{- range $name, $value := .Values.serviceMonitor.labels }}
    {{ $name }}: {{ $value | quote }}
    {{- end }}
spec:
  # The rules know the daemon as job="finitewatch", whatever the release is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "finitewatch.selector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      # Keeps `instance` stable: the pod's address changes at a restart, but its counters continue.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
          targetLabel: instance
      {{- with .Values.secretName }}
      scheme: https
      authorization:
        credentials: {name: {{ . | quote }}, key: http.token}
      tlsConfig:
        serverName: {{ $.Values.serviceMonitor.serverName | default (printf "%s.%s.svc" (include "finitewatch.name" $) $.Release.Namespace) | quote }}
        ca:
          secret: {name: {{ . | quote }}, key: {{ $.Values.serviceMonitor.caKey | quote }}}
      {{- end }}
{{- end }}
