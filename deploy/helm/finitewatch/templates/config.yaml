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
{{- if eq (dig "journal" "backend" "files" .Values.config) "jetstream" | and (not .Values.cluster.enabled) | or (hasKey .Values.config "role") }}
{{- fail "config.role and config.journal.backend are the chart's to set; see cluster in values.yaml" }}
{{- end }}
{{- if .Values.cluster.enabled }}
{{- $nats := .Values.cluster.nats }}
{{- if not $nats.servers }}
{{- fail "set cluster.nats.servers to the addresses of your NATS servers" }}
{{- end }}
{{- $hasLogin := or $nats.user $nats.credentials $nats.clientCertificate }}
{{- if and $hasLogin (not $nats.secretName) }}
{{- fail "set cluster.nats.secretName to the Secret that has the login" }}
{{- end }}
{{- if and $nats.user $nats.credentials }}
{{- fail "set cluster.nats.user or cluster.nats.credentials, not both" }}
{{- end }}
{{- $files := dict }}
{{- if $nats.user }}
{{- $_ := set $files "password_file" "password" }}
{{- end }}
{{- if $nats.credentials }}
{{- $_ := set $files "credentials_file" "user.creds" }}
{{- end }}
{{- if $nats.clientCertificate }}
{{- $_ := merge $files (dict "tls_certificate_file" "tls.crt" "tls_key_file" "tls.key") }}
{{- end }}
{{- if and $nats.secretName $nats.caKey }}
{{- $_ := set $files "tls_ca_file" $nats.caKey }}
{{- end }}
{{- $hasTls := or $files.tls_ca_file $nats.clientCertificate (contains "tls://" (join " " $nats.servers)) }}
{{- if and .Values.secretName (not (and $hasLogin $hasTls)) }}
{{- fail "NATS needs TLS, and cluster.nats.user, credentials or clientCertificate" }}
{{- end }}
{{- $jetstream := dict "servers" $nats.servers }}
{{- with $nats.user }}
{{- $_ := set $jetstream "user" . }}
{{- end }}
{{- range $setting, $file := $files }}
{{- $_ := set $jetstream $setting (print "../nats/" $file) }}
{{- end }}
{{- range $setting, $_ := .Values.config.jetstream }}
{{- if not (has $setting (list "name" "partitions" "replicas" "lease_seconds")) }}
{{- fail (printf "config.jetstream.%s is the chart's to set; see cluster.nats in values.yaml" $setting) }}
{{- end }}
{{- end }}
{{- $_ := set $own "jetstream" $jetstream }}
{{- $_ := set $own "journal" (dict "backend" "jetstream") }}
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
