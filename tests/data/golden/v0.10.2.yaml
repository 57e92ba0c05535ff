---
# Defaults: sha256:3c33b8f4410d285d
apiVersion: v1
data:
  config: '{"agentTLSMode":"system-store","clientID":"id","labels":{}}'
kind: ConfigMap
metadata:
  name: fleet-agent
  namespace: cattle-fleet-system

---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cattle-fleet-system-fleet-agent-role
rules:
- apiGroups:
  - '*'
  resources:
  - '*'
  verbs:
  - '*'
- nonResourceURLs:
  - '*'
  verbs:
  - '*'

---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cattle-fleet-system-fleet-agent-role-binding
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cattle-fleet-system-fleet-agent-role
subjects:
- kind: ServiceAccount
  name: fleet-agent
  namespace: cattle-fleet-system

---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fleet-agent
  namespace: cattle-fleet-system

---
apiVersion: v1
automountServiceAccountToken: false
kind: ServiceAccount
metadata:
  name: default
  namespace: cattle-fleet-system

---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fleet-agent
  namespace: cattle-fleet-system
spec:
  selector:
    matchLabels:
      app: fleet-agent
  strategy: {}
  template:
    metadata:
      creationTimestamp: null
      labels:
        app: fleet-agent
    spec:
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - preference:
              matchExpressions:
              - key: fleet.cattle.io/agent
                operator: In
                values:
                - "true"
            weight: 1
      containers:
      - command:
        - fleetagent
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: AGENT_SCOPE
        image: rancher/fleet-agent:v0.10.2
        name: fleet-agent
        resources: {}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /.kube
          name: kube
      - command:
        - fleetagent
        - clusterstatus
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: CHECKIN_INTERVAL
          value: 0s
        image: rancher/fleet-agent:v0.10.2
        name: fleet-agent-clusterstatus
        resources: {}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
      initContainers:
      - command:
        - fleetagent
        - register
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        image: rancher/fleet-agent:v0.10.2
        name: fleet-agent-register
        resources: {}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsGroup: 1000
        runAsNonRoot: true
        runAsUser: 1000
      serviceAccountName: fleet-agent
      tolerations:
      - effect: NoSchedule
        key: node.cloudprovider.kubernetes.io/uninitialized
        operator: Equal
        value: "true"
      - effect: NoSchedule
        key: cattle.io/os
        operator: Equal
        value: linux
      volumes:
      - emptyDir: {}
        name: kube

---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default-allow-all
  namespace: cattle-fleet-system
spec:
  egress:
  - {}
  ingress:
  - {}
  podSelector: {}
  policyTypes:
  - Ingress
  - Egress

---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fleet-agent
  namespace: cattle-fleet-system
spec:
  selector:
    matchLabels:
      app: fleet-agent
  serviceName: fleet-agent
  template:
    metadata:
      creationTimestamp: null
      labels:
        app: fleet-agent
    spec:
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - preference:
              matchExpressions:
              - key: fleet.cattle.io/agent
                operator: In
                values:
                - "true"
            weight: 1
      containers:
      - command:
        - fleetagent
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: AGENT_SCOPE
        image: rancher/fleet-agent:v0.10.2
        name: fleet-agent
        resources: {}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /.kube
          name: kube
      - command:
        - fleetagent
        - clusterstatus
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: CHECKIN_INTERVAL
          value: 0s
        image: rancher/fleet-agent:v0.10.2
        name: fleet-agent-clusterstatus
        resources: {}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
      initContainers:
      - command:
        - fleetagent
        - register
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        image: rancher/fleet-agent:v0.10.2
        name: fleet-agent-register
        resources: {}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsGroup: 1000
        runAsNonRoot: true
        runAsUser: 1000
      serviceAccountName: fleet-agent
      tolerations:
      - effect: NoSchedule
        key: node.cloudprovider.kubernetes.io/uninitialized
        operator: Equal
        value: "true"
      - effect: NoSchedule
        key: cattle.io/os
        operator: Equal
        value: linux
      volumes:
      - emptyDir: {}
        name: kube
  updateStrategy: {}
---
# Every field set: sha256:e2447158f5ba2f6d
apiVersion: v1
data:
  config: '{"agentTLSMode":"system-store","clientID":"id","labels":{}}'
kind: ConfigMap
metadata:
  name: fleet-agent
  namespace: agents

---
apiVersion: scheduling.k8s.io/v1
description: Priority class for Fleet Agent
kind: PriorityClass
metadata:
  name: fleet-agent-priority-class
value: 7

---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fleet-agent-pod-disruption-budget
  namespace: agents
spec:
  minAvailable: 1
  selector:
    matchLabels:
      app: fleet-agent

---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: agents-fleet-agent-role
rules:
- apiGroups:
  - '*'
  resources:
  - '*'
  verbs:
  - '*'
- nonResourceURLs:
  - '*'
  verbs:
  - '*'

---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: agents-fleet-agent-role-binding
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: agents-fleet-agent-role
subjects:
- kind: ServiceAccount
  name: fleet-agent
  namespace: agents

---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fleet-agent
  namespace: agents

---
apiVersion: v1
automountServiceAccountToken: false
kind: ServiceAccount
metadata:
  name: default
  namespace: agents

---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fleet-agent
  namespace: agents
spec:
  selector:
    matchLabels:
      app: fleet-agent
  strategy: {}
  template:
    metadata:
      creationTimestamp: null
      labels:
        app: fleet-agent
    spec:
      affinity: {}
      containers:
      - command:
        - fleetagent
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: AGENT_SCOPE
          value: agents
        - name: NO_PROXY
          value: localhost
        image: localhost:5000/rancher/fleet-agent:v0.10.2
        name: fleet-agent
        resources:
          limits:
            memory: 1Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /.kube
          name: kube
      - command:
        - fleetagent
        - clusterstatus
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: CHECKIN_INTERVAL
          value: 0s
        - name: NO_PROXY
          value: localhost
        image: localhost:5000/rancher/fleet-agent:v0.10.2
        name: fleet-agent-clusterstatus
        resources:
          limits:
            memory: 1Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
      hostNetwork: true
      initContainers:
      - command:
        - fleetagent
        - register
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: NO_PROXY
          value: localhost
        image: localhost:5000/rancher/fleet-agent:v0.10.2
        name: fleet-agent-register
        resources:
          limits:
            memory: 1Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: fleet-agent-priority-class
      securityContext:
        runAsGroup: 1000
        runAsNonRoot: true
        runAsUser: 1000
      serviceAccountName: fleet-agent
      tolerations:
      - effect: NoSchedule
        key: node.cloudprovider.kubernetes.io/uninitialized
        operator: Equal
        value: "true"
      - effect: NoSchedule
        key: cattle.io/os
        operator: Equal
        value: linux
      - key: z
        operator: Exists
      - key: a
        value: "1"
      volumes:
      - emptyDir: {}
        name: kube

---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default-allow-all
  namespace: agents
spec:
  egress:
  - {}
  ingress:
  - {}
  podSelector: {}
  policyTypes:
  - Ingress
  - Egress

---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fleet-agent
  namespace: agents
spec:
  selector:
    matchLabels:
      app: fleet-agent
  serviceName: fleet-agent
  template:
    metadata:
      creationTimestamp: null
      labels:
        app: fleet-agent
    spec:
      affinity: {}
      containers:
      - command:
        - fleetagent
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: AGENT_SCOPE
          value: agents
        - name: NO_PROXY
          value: localhost
        image: localhost:5000/rancher/fleet-agent:v0.10.2
        name: fleet-agent
        resources:
          limits:
            memory: 1Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /.kube
          name: kube
      - command:
        - fleetagent
        - clusterstatus
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: CHECKIN_INTERVAL
          value: 0s
        - name: NO_PROXY
          value: localhost
        image: localhost:5000/rancher/fleet-agent:v0.10.2
        name: fleet-agent-clusterstatus
        resources:
          limits:
            memory: 1Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
      hostNetwork: true
      initContainers:
      - command:
        - fleetagent
        - register
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: NO_PROXY
          value: localhost
        image: localhost:5000/rancher/fleet-agent:v0.10.2
        name: fleet-agent-register
        resources:
          limits:
            memory: 1Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          privileged: false
          readOnlyRootFilesystem: true
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: fleet-agent-priority-class
      securityContext:
        runAsGroup: 1000
        runAsNonRoot: true
        runAsUser: 1000
      serviceAccountName: fleet-agent
      tolerations:
      - effect: NoSchedule
        key: node.cloudprovider.kubernetes.io/uninitialized
        operator: Equal
        value: "true"
      - effect: NoSchedule
        key: cattle.io/os
        operator: Equal
        value: linux
      - key: z
        operator: Exists
      - key: a
        value: "1"
      volumes:
      - emptyDir: {}
        name: kube
  updateStrategy: {}
