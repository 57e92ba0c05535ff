current-context: a
contexts:
- {name: a, context: {cluster: a, user: a}}
- {name: b, context: {cluster: a, user: b}}
clusters:
- name: a
  cluster: {server: "https://127.0.0.1:6443/k8s", certificate-authority-data: cGVt, certificate-authority: ""}
users:
- name: a
  user: {token: t}
- name: b
  user: {tokenFile: /token, exec: {command: sh}, auth-provider: {name: gcp}, client-key: /key}
