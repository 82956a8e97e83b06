apiVersion: v1
kind: Pod
metadata:
  {{- include "kvrouter.metadata" (list . "test" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "kvrouter.pod" (list . (pick .Values "nodeSelector" "tolerations")) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: workers
      {{- include "kvrouter.image" . | nindent 6 }}
      args:
        - workers
        {{- include "kvrouter.adminArgs" . | nindent 8 }}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
      volumeMounts:
        - {name: secrets, mountPath: /etc/kvrouter/secrets, readOnly: true}
  volumes:
    {{- include "kvrouter.secretVolume" (list . "test") | nindent 4 }}
