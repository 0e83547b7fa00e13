{{- if .Values.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "finitewatch.name" . }}-dashboards
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finitewatch.labels" . | nindent 4 }}
    {{- range $name, $value := .Values.dashboards.labels }}
    {{ $name }}: {{ $value | quote }}
    {{- end }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  finitewatch-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
