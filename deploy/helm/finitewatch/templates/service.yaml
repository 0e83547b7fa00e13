apiVersion: v1
kind: Service
metadata:
  name: {{ include "finitewatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finitewatch.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  # A daemon with a full disk is not ready, and only it can say why. There is no other to turn to.
  publishNotReadyAddresses: true
  selector:
    {{- include "finitewatch.selector" . | nindent 4 }}
  ports:
    - {name: records, port: 19410, targetPort: records}
    - {name: http, port: 19411, targetPort: http}
