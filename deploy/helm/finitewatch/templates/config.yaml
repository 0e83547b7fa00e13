{{- if not (or .Values.secretName .Values.insecure) }}
{{- fail "set secretName to a Secret with the keys, certificate and token, or insecure=true on a network that you trust" }}
{{- end }}
{{- $own := dict "listen" "tcp://0.0.0.0:19410" "http" "0.0.0.0:19411" "data_dir" "/var/lib/finitewatch" }}
{{- $_ := set $own "insecure" (not .Values.secretName) }}
{{- $access := dict }}
{{- if .Values.secretName }}
{{- range $setting, $file := dict "key_file" "daemon.key" "client_keys" "clients.pub" "tls_certificate_file" "tls.crt" "tls_key_file" "tls.key" "token_file" "http.token" }}
{{- $_ := set $access $setting (print "../secret/" $file) }}
{{- end }}
{{- end }}
{{- $_ := set $own "access" $access }}
{{- $packs := list }}
{{- range $name, $_ := .Values.packs }}
{{- $packs = append $packs (printf "pack-%s.yaml" $name) }}
{{- end }}
{{- $_ := set $own "packs" $packs }}
{{- range $setting, $_ := .Values.config }}
{{- if hasKey $own $setting }}
{{- fail (printf "config.%s is the chart's to set; see values.yaml" $setting) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "finitewatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finitewatch.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- merge $own .Values.config | toYaml | nindent 4 }}
  {{- range $name, $text := .Values.packs }}
  pack-{{ $name }}.yaml: {{ $text | toJson }}
  {{- end }}
