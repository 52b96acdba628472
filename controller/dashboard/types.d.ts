// These types are what the pages read of the admin API. docs/reference/openapi.json has all of it.

type State = "Sleeping" | "Waking" | "Running" | "Stopped" | "Failed";
type Protocol = "http" | "tcp" | "postgres";
type Paging = { page: number; pages: number; matching: number };
type Pool = { name: string; unassigned: number; waiting: number; ceiling: number | null };

type Summary = {
  name: string;
  state: State;
  reason: string;
  protocol: Protocol;
  ready: number;
  ceiling: number;
  requests: number;
  saved_seconds: number | null;
};

type Overview = {
  services: Summary[];
  paging: Paging;
  counts: Partial<Record<State, number>>;
  pools: (Pool & { state: State; functions: number; assigned: number })[];
  saved_seconds: number;
  awake_seconds: number;
  since: number;
  can_sleep: number;
  asleep: number;
  freed: { services: number; cpu_milli: number; memory_bytes: number };
  troubles: { service: string | null; is_service: boolean; text: string }[];
  trouble_count: number;
  warnings: string[];
};

type Instance = {
  state: string;
  frozen: boolean;
  spare: boolean;
  release: string;
  pid: number | null;
  address: string | null;
  container: string | null;
  placement: { namespace: string; pod: string; node: string | null } | null;
  obstacle: string | null;
  last_probe: string | null;
};

type Failure = { message: string; last_lines: string[]; seconds_ago: number | null; is_over: boolean };
type Refusals = { reason: string; keys: string[]; count: number; seconds_ago: number };

type StackWakeStep = { service: string; reason: string; began_ms: number; ended_ms: number | null; has_failed: boolean };
type StackWake = { at: number; steps: StackWakeStep[] };

type Explanation = {
  name: string;
  state: State;
  reason: string;
  protocol: Protocol;
  fallback: string | null;
  depends_on: string[];
  group: string | null;
  kept_awake_by: string[];
  stack_wake: StackWake | null;
  requests_in_flight: number;
  requests_held: number;
  streams: number;
  refusals: Refusals[];
  on_probation: boolean;
  wanted: number;
  ceiling: number;
  instances: Instance[];
  release: string | null;
  pending_release: string | null;
  last_failure: Failure | null;
  warnings: string[];
  min_replicas: number;
  max_replicas: number | null;
  advice: { instances: number; reason: string; decides: boolean }[];
  prewarm: string | null;
  room: { fit: number; bound_by: string } | null;
};

type Runtime = {
  runs: string;
  node: string | null;
  architecture: string | null;
  requests: string | null;
  healthcheck: string | null;
  max_concurrency: number;
  queue_depth: number;
  idle_seconds: number;
  startup_timeout_seconds: number;
  request_timeout_seconds: number | null;
  freeze_seconds: number | null;
};

type Wake = {
  at: number;
  reason: string;
  queued_ms: number;
  launch_ms: number | null;
  start_ms: number | null;
  unfinished_ms: number | null;
  is_underway: boolean;
  has_failed: boolean;
};

type Served = { at: number; method: string; path: string; status: number; reason: string | null; duration_ms: number; held_ms: number | null };

type Activity = {
  runtime: Runtime;
  urls: string[];
  refused_commands: Record<string, string>;
  saved_seconds: number | null;
  queued_ms: number | null;
  series: { step_seconds: number; requests: number[]; instances: number[]; ceiling: number[] };
  wakes: Wake[];
  events: { at: number; text: string; is_warning: boolean }[];
  requests: Served[];
};

type Holder = { name: string; is_own: boolean; instances: number; cpu_milli: number; memory_bytes: number };
type NodeUse = { name: string; cpu_milli: number; memory_bytes: number; holders: Holder[] };
type Capacity = { nodes: NodeUse[]; paging: Paging; is_local: boolean };

type Stack = { members: (Summary & { depends_on: string[]; group: string | null })[]; member_count: number; asleep: number };
type StackPage = { stacks: Stack[]; paging: Paging };

type Route = {
  is_exact?: boolean;
  methods?: string[];
  headers?: Record<string, string>;
  strip_prefix?: boolean;
  affinity?: Record<string, string>;
};
type Side = { service: string; state: State; share: number; fallback: string | null };
type RoutePage = { routes: { url: string; route: Route; sides: Side[] }[]; paging: Paging };

type Port = { address: string; protocol: Protocol; databases: string[]; allowed_networks: string[]; service: Summary };
type PortPage = { ports: Port[]; paging: Paging };

type InstancePage = {
  kind: "process" | "container" | "pod";
  instances: { service: string; state: State; runs: string; instance: Instance | null }[];
  paging: Paging;
};
