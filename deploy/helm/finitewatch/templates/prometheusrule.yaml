{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "finitewatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finitewatch.labels" . | nindent 4 }}
    {{- range $name, $value := .Values.prometheusRule.labels }}
    {{ $name }}: {{ $value | quote }}
    {{- end }}
spec:
  groups:
    {{- (.Files.Get "files/rules.yml" | fromYaml).groups | required "files/rules.yml must be a link to services/prometheus/rules.yml" | toYaml | nindent 4 }}
{{- end }}
