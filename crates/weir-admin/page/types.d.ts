// Types for `tsc`: the console's own, and the fields of the API that it uses. /openapi.json documents the latter.

type Content = Node | string | false | null | undefined | Content[];
type Attributes = Record<string, string | number | boolean | null | undefined | ((event: Event) => void)>;
type Params = Record<string, string | number | undefined>;
type Fields = Record<string, string>;
type Tone = "ok" | "danger" | "warning" | "unknown" | "shadow" | "suspended" | "neutral";
type Route = { view: string; params: Record<string, string | undefined> };
/** A column without a `type` wraps, and has a full row on a phone. */
type Column<T> = { title: string; type?: "number" | "word" | "actions"; hint?: string; render: (row: T) => Content };
type Context = {
  params: Route["params"];
  caller: Caller;
  canOperate: boolean;
  status: import("./resources.js").Resource<Status>;
};
type TargetChoice = { title: string; target: Target; isLiteral: boolean; isFallback?: boolean };

interface Action {
  title: string;
  tone: Tone;
  path: "quotas" | "forgive";
  renderFields?: (fields: Fields) => Content;
  summarize: (fields: Fields) => [string, Content][];
  /** Returns undefined while the fields are incomplete. */
  buildBody: (fields: Fields) => object | undefined;
  describeResult: (fields: Fields, response: any) => string;
}

interface Responses {
  whoami: Caller;
  status: Status;
  quotas: RuleListing;
  explain: Explanation;
  history: HistoryEntry[];
  usage: UsageReport;
}

type Caller = { name: string; role: "viewer" | "operator" | "admin"; tenant: string | null };
type ClientName = { user: string; client_id: string };
type Target = { tenant?: string; user?: string; client_id?: string; ip?: string; topic?: string };
type State = "ok" | "unknown" | "warning" | "slowing";

interface Status {
  verdicts: Verdict[];
  notices: { state: State; text: string; is_suspension: boolean }[];
  is_fleet: boolean;
  is_suspended: boolean;
  connections: number;
  produce_rate: number;
  fetch_rate: number;
  proxies: number | null;
  members: Member[];
  more_members: number;
  limits: Limit[];
  more_limits: number;
  tenants: Tenant[];
  more_tenants: number;
  clients: Flow[];
  more_clients: number;
  topics: Flow[];
  more_topics: number;
  load: ClientLoad[];
  more_load: number;
  findings: Finding[];
  more_findings: number;
  brokers: Broker[];
  overloaded_brokers: Overload[];
  disks: Disk[];
  more_disks: number;
}

type Verdict = { part: string; state: State; text: string };

interface Member {
  id: string;
  name: string;
  version: string;
  is_self: boolean;
  state: State;
  problems: string[];
  connections: number;
  produce_rate: number;
  fetch_rate: number;
  clients: number;
  throttled_clients: number;
  worker_lag_seconds: number | null;
}

interface Limit {
  rule: string;
  target: Target;
  key: string;
  scope?: string;
  shadow: boolean;
  value: number;
  allowed: number;
  rate: number;
  headroom: number;
  total_rate: number;
  budgets: number;
  clients: number;
  history: [number, number][];
}

type Tenant = {
  name: string;
  weight: number;
  clients: number;
  throttled_clients: number;
  produce: TenantRate;
  fetch: TenantRate;
};
type TenantRate = {
  rate: number;
  allowed: number | null;
  guarantee: number | null;
  ceiling: number | null;
  capacity: number | null;
};

interface Flow extends ClientName {
  topic?: string;
  tenant: string;
  direction: string;
  byte_rate: number;
  request_rate: number;
  refusal_rate: number;
  throttled: number;
  throttled_by: string | null;
  shadow_throttled: number;
  shadow_throttled_by: string | null;
  broker_seconds: number | null;
  topics?: string[];
  has_more_topics?: boolean;
}

type LoadRate =
  `${"produce_request" | "fetch_request" | "metadata_request" | "offset_commit" | "group_join" | "other_request" | "producer_id" | "connection_creation"}_rate`;

interface ClientLoad extends ClientName, Record<LoadRate, number> {
  tenant: string;
  library: string | null;
  address: string | null;
  broker_percentage: number;
  connections: number;
  batch_bytes: number | null;
}

interface Finding extends ClientName {
  kind: string;
  title: string;
  library: string | null;
  address: string | null;
  behavior: string;
  duration_seconds: number;
  remedy: string;
  command: string;
  change: Quota;
  warning: string | null;
  contained_by: string | null;
}

type Broker = { name: string; state: State; text: string; latency_seconds: number | null; is_overloaded: boolean };
type Disk = {
  broker: string;
  path: string;
  total_bytes: number;
  usable_bytes: number;
  seconds_until_full: number | null;
  is_filling: boolean;
};

interface Overload {
  broker: string;
  is_enforced: boolean;
  is_backing_off: boolean;
  queueing_seconds: number | null;
  in_flight_limit: number | null;
  waiting_requests: number;
  clients: (ClientName & {
    tenant: string;
    load: number;
    request_rate: number;
    wait_seconds: number;
    is_slowed: boolean;
  })[];
  more_slowed_clients: number;
}

type Quota = Target & { key: string; value: number | null; scope?: string };

interface RuleEntry {
  quota: Quota;
  text: string;
  source: string;
  by: string | null;
  at: string | null;
  expires_at: string | null;
  reason?: string;
  shadow: boolean;
  schedule: string | null;
  in_force: boolean;
  local?: boolean;
  conflict?: string;
}

type HistoryEntry = RuleEntry & { kind: string; previous_text?: string };
type RuleListing = {
  quotas: RuleEntry[];
  more?: number;
  tenant_quotas?: RuleEntry[];
  tenants?: { name: string; users?: string[]; client_ids?: string[] }[];
};
type AppliedRule = { winner: RuleEntry; shared_by: string; losers: RuleEntry[] };
type Explanation = {
  rules: AppliedRule[];
  tenancy: string[];
  tenant?: string;
  tenant_quotas?: RuleEntry[];
  overloads?: string[];
};
type Effects = { warnings: { kind: string; text: string }[]; more_warnings: number; sharing: string[] };

type UsageField = "produce_bytes" | "fetch_bytes" | "requests" | "throttled_seconds";
type UsageRow = Record<UsageField, number> & { name: string; subgroup?: string; share?: number; cost?: number };
type UsageGroup = Record<UsageField, number[]> & { name: string };
type UsageSeries = { step_seconds: number; starts: number[]; groups: UsageGroup[]; rest: UsageGroup | null };

interface UsageReport {
  from: string | null;
  until: string | null;
  rows: UsageRow[];
  subtotals?: UsageRow[];
  total: UsageRow;
  omitted_rows?: number;
  notes?: string[];
  series?: UsageSeries;
}
