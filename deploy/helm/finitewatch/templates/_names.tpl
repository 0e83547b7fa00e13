{{/* At most 52 characters, since a StatefulSet's pods get a label of its name and a hash. */}}
{{- define "finitewatch.name" -}}
{{- $name := contains "finitewatch" .Release.Name | ternary .Release.Name (print .Release.Name "-finitewatch") -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "finitewatch.selector" -}}
app.kubernetes.io/name: finitewatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "finitewatch.labels" -}}
{{ include "finitewatch.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
