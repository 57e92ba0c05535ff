//! The Go layout of the Kubernetes types in a Cluster's spec.

use super::gojson::{
    Field,
    Presence::{Always, IfNotEmpty, IfSet},
    Type::{self, Bool, Integer, List, Map, Quantity, Struct, Text},
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const TEXTS: Type = List(&Text);

pub const ENV: Type = List(&Struct(&[
    Field("name", Always, &Text),
    Field("value", IfNotEmpty, &Text),
    Field("valueFrom", IfSet, &ENV_SOURCE),
]));

const ENV_SOURCE: Type = Struct(&[
    Field("fieldRef", IfSet, &FIELD_REF),
    Field("resourceFieldRef", IfSet, &RESOURCE_FIELD_REF),
    Field("configMapKeyRef", IfSet, &KEY_REF),
    Field("secretKeyRef", IfSet, &KEY_REF),
    Field("fileKeyRef", IfSet, &FILE_KEY_REF),
]);

const FIELD_REF: Type = Struct(&[Field("apiVersion", IfNotEmpty, &Text), Field("fieldPath", Always, &Text)]);

const RESOURCE_FIELD_REF: Type = Struct(&[
    Field("containerName", IfNotEmpty, &Text),
    Field("resource", Always, &Text),
    Field("divisor", Always, &Quantity),
]);

const KEY_REF: Type =
    Struct(&[Field("name", IfNotEmpty, &Text), Field("key", Always, &Text), Field("optional", IfSet, &Bool)]);

const FILE_KEY_REF: Type = Struct(&[
    Field("volumeName", Always, &Text),
    Field("path", Always, &Text),
    Field("key", Always, &Text),
    Field("optional", IfSet, &Bool),
]);

pub const TOLERATIONS: Type = List(&Struct(&[
    Field("key", IfNotEmpty, &Text),
    Field("operator", IfNotEmpty, &Text),
    Field("value", IfNotEmpty, &Text),
    Field("effect", IfNotEmpty, &Text),
    Field("tolerationSeconds", IfSet, &Integer),
]));

pub const AFFINITY: Type = Struct(&[
    Field("nodeAffinity", IfSet, &NODE_AFFINITY),
    Field("podAffinity", IfSet, &POD_AFFINITY),
    Field("podAntiAffinity", IfSet, &POD_AFFINITY),
]);

const NODE_AFFINITY: Type = Struct(&[
    Field(REQUIRED, IfSet, &Struct(&[Field("nodeSelectorTerms", Always, &List(&NODE_TERM))])),
    Field(
        PREFERRED,
        IfNotEmpty,
        &List(&Struct(&[Field("weight", Always, &Integer), Field("preference", Always, &NODE_TERM)])),
    ),
]);

const NODE_TERM: Type =
    Struct(&[Field("matchExpressions", IfNotEmpty, &REQUIREMENTS), Field("matchFields", IfNotEmpty, &REQUIREMENTS)]);

const REQUIREMENTS: Type = List(&Struct(&[
    Field("key", Always, &Text),
    Field("operator", Always, &Text),
    Field("values", IfNotEmpty, &TEXTS),
]));

const POD_AFFINITY: Type = Struct(&[
    Field(REQUIRED, IfNotEmpty, &List(&POD_TERM)),
    Field(
        PREFERRED,
        IfNotEmpty,
        &List(&Struct(&[Field("weight", Always, &Integer), Field("podAffinityTerm", Always, &POD_TERM)])),
    ),
]);

const POD_TERM: Type = Struct(&[
    Field("labelSelector", IfSet, &LABEL_SELECTOR),
    Field("namespaces", IfNotEmpty, &TEXTS),
    Field("topologyKey", Always, &Text),
    Field("namespaceSelector", IfSet, &LABEL_SELECTOR),
    Field("matchLabelKeys", IfNotEmpty, &TEXTS),
    Field("mismatchLabelKeys", IfNotEmpty, &TEXTS),
]);

const LABEL_SELECTOR: Type =
    Struct(&[Field("matchLabels", IfNotEmpty, &Map(&Text)), Field("matchExpressions", IfNotEmpty, &REQUIREMENTS)]);

pub const RESOURCES: Type = Struct(&[
    Field("limits", IfNotEmpty, &Map(&Quantity)),
    Field("requests", IfNotEmpty, &Map(&Quantity)),
    Field("claims", IfNotEmpty, &List(&Struct(&[Field("name", Always, &Text), Field("request", IfNotEmpty, &Text)]))),
]);

pub const SCHEDULING: Type = Struct(&[
    Field(
        "priorityClass",
        IfSet,
        &Struct(&[Field("value", IfNotEmpty, &Integer), Field("preemptionPolicy", IfSet, &Text)]),
    ),
    Field(
        "podDisruptionBudget",
        IfSet,
        &Struct(&[Field("minAvailable", IfNotEmpty, &Text), Field("maxUnavailable", IfNotEmpty, &Text)]),
    ),
]);

pub const SECRET_NAMES: Type = List(&Struct(&[Field("name", IfNotEmpty, &Text)]));
