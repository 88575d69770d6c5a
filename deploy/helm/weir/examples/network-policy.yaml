# Prevents clients from bypassing the proxy. Choose one of the two policies, and change its names and networks.
# The cluster's network plugin must enforce NetworkPolicy.

# Brokers in this cluster: only weir and the brokers themselves may connect to them.
# Add the pods of an operator that manages them. Policies are additive, so restrict any other that opens these ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: brokers-only-through-weir
  namespace: kafka
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kafka
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kafka
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: weir
          podSelector:
            matchLabels:
              app.kubernetes.io/name: weir
              app.kubernetes.io/component: proxy
      ports:
        - port: 9092
---
# Brokers outside the cluster, as on MSK: apply this in each client namespace. It allows all but the broker ports.
# If a policy already restricts egress, edit that policy instead: allow weir's pods and remove the brokers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kafka-only-through-weir
  namespace: orders
spec:
  podSelector: {}
  policyTypes: [Egress]
  egress:
    - ports:
        - {protocol: UDP}
        - {port: 1, endPort: 9091}
        - {port: 9099, endPort: 65535}
    # Allows the broker ports for destinations outside the broker subnets.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.32.0/24, 10.0.33.0/24, 10.0.34.0/24]
