SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.api_keys (
    id text NOT NULL,
    name text NOT NULL,
    digest text NOT NULL,
    admin boolean NOT NULL,
    created_at double precision NOT NULL,
    revoked_at double precision
);
CREATE TABLE public.batches (
    id text NOT NULL,
    status text NOT NULL,
    owner text NOT NULL,
    webhook_url json,
    endpoint text NOT NULL,
    completion_window text NOT NULL,
    input_file_id text NOT NULL,
    output_file_id text,
    error_file_id text,
    total bigint NOT NULL,
    succeeded bigint NOT NULL,
    failed bigint NOT NULL,
    cancelled bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    created_at double precision NOT NULL,
    fed_at double precision NOT NULL,
    in_progress_at double precision,
    finalizing_at double precision,
    completed_at double precision,
    failed_at double precision,
    cancelling_at double precision,
    cancelled_at double precision,
    metadata json,
    errors json
);
CREATE TABLE public.counters (
    model text NOT NULL,
    name text NOT NULL,
    total double precision NOT NULL
);
CREATE TABLE public.event_logs (
    job_id text NOT NULL,
    events json NOT NULL
);
CREATE TABLE public.file_chunks (
    file_id text NOT NULL,
    number integer NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.files (
    id text NOT NULL,
    state text NOT NULL,
    owner text NOT NULL,
    purpose text NOT NULL,
    filename json NOT NULL,
    bytes bigint NOT NULL,
    created_at double precision NOT NULL
);
CREATE TABLE public.images (
    job_id text NOT NULL,
    number integer NOT NULL,
    png bytea NOT NULL
);
CREATE TABLE public.jobs (
    id text NOT NULL,
    owner text NOT NULL,
    kind text NOT NULL,
    model text NOT NULL,
    status text NOT NULL,
    priority integer NOT NULL,
    timeout_s double precision,
    idempotency_key text,
    fingerprint text,
    answer_key text,
    batch_id text,
    rank integer,
    queue text,
    attempts integer NOT NULL,
    lost_leases integer NOT NULL,
    on_trial boolean NOT NULL,
    crashes integer NOT NULL,
    lease_expires_at double precision,
    created_at double precision NOT NULL,
    started_at double precision,
    finished_at double precision,
    tokens_per_second double precision,
    custom_id json,
    webhook_url json,
    metadata json,
    error json,
    result json
);
CREATE TABLE public.model_orders (
    model text NOT NULL,
    load boolean NOT NULL,
    ordered_at double precision NOT NULL
);
CREATE TABLE public.requests (
    job_id text NOT NULL,
    body json NOT NULL
);
CREATE TABLE public.webhook_secrets (
    owner text NOT NULL,
    secret text NOT NULL
);
CREATE TABLE public.webhooks (
    id text NOT NULL,
    owner text NOT NULL,
    url json NOT NULL,
    event text NOT NULL,
    subject_id text NOT NULL,
    tries integer NOT NULL,
    created_at double precision NOT NULL,
    due_at double precision NOT NULL
);
CREATE TABLE public.workers (
    id text NOT NULL,
    model text NOT NULL,
    state text NOT NULL,
    capacity integer NOT NULL,
    started_at double precision NOT NULL,
    expires_at double precision NOT NULL,
    details json NOT NULL
);
INSERT INTO public.alembic_version VALUES ('0001');
INSERT INTO public.batches VALUES ('batch_18f6fb4edf5620ec9f4f83b557a0b5f1', 'completed', '', NULL, '/v1/chat/completions', '24h', 'file-18f6fb4ede7535517b706649cea588a1', 'file-18f6fb4ee177ece8184bc78c54f7d981', 'file-18f6fb4ee1aecffbf6cb1d70d8b79d39', 2, 1, 1, 0, 13, 9, 2, 0, 1798901417.35571, 1798901417.374198, 1798901417.368731, 1798901417.389222, 1798901417.397399, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES ('batch_18f6fb4ee32725ccf128daa84f283a63', 'in_progress', '', NULL, '/v1/chat/completions', '24h', 'file-18f6fb4ee2be61db86a1c1112b63edb5', NULL, NULL, 16, 1, 1, 0, 13, 9, 2, 0, 1798901417.420493, 1798901417.43814, 1798901417.431705, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES ('batch_18f6fb4fb95597894347d3da61cc7519', 'validating', '', NULL, '/v1/chat/completions', '24h', 'file-18f6fb4ee608194a83d9b3bed9ddd570', NULL, NULL, 0, 0, 0, 0, 0, 0, 0, 0, 1798901421.01496, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.counters VALUES ('scripted', 'first_token:0', 1);
INSERT INTO public.counters VALUES ('scripted', 'first_token_sum', 0.026548318582399588);
INSERT INTO public.counters VALUES ('scripted', 'failed', 1);
INSERT INTO public.counters VALUES ('scripted', 'error:engine_error', 1);
INSERT INTO public.counters VALUES ('scripted', 'succeeded', 3);
INSERT INTO public.counters VALUES ('scripted', 'input_tokens', 50);
INSERT INTO public.counters VALUES ('scripted', 'cached_tokens', 18);
INSERT INTO public.counters VALUES ('scripted', 'output_tokens', 12);
INSERT INTO public.counters VALUES ('scripted', 'rate_sum', 18849.7);
INSERT INTO public.counters VALUES ('scripted', 'rate_count', 3);
INSERT INTO public.event_logs VALUES ('job_18f6fb4edab30a9960b7bf6e8d9baec8', '[{"fingerprint":"d487b16e61d06828bcc287b3b82f92e177b848c40fd88427439aa9eb4c419046","inherits":{}},{"content":"é"},{"content":"\u0000"},{"content":"🦊"}]');
INSERT INTO public.file_chunks VALUES ('file-18f6fb4ede7535517b706649cea588a1', 0, '\x7b22637573746f6d5f6964223a202231222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c22785c225d227d5d7d7d0a7b22637573746f6d5f6964223a202232222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b7d7d0a');
INSERT INTO public.file_chunks VALUES ('file-18f6fb4ee177ece8184bc78c54f7d981', 0, '\x7b226964223a226a6f625f31386636666234656466353632306563396634663833623535376130623566313030303030222c22637573746f6d5f6964223a2231222c22726573706f6e7365223a7b227374617475735f636f6465223a3230302c22726571756573745f6964223a226a6f625f31386636666234656466353632306563396634663833623535376130623566313030303030222c22626f6479223a7b226964223a226a6f625f31386636666234656466353632306563396634663833623535376130623566313030303030222c226f626a656374223a22636861742e636f6d706c6574696f6e222c2263726561746564223a313739383930313431372c226d6f64656c223a227363726970746564222c2263686f69636573223a5b7b22696e646578223a302c226c6f6770726f6273223a6e756c6c2c2266696e6973685f726561736f6e223a2273746f70222c226d657373616765223a7b22726f6c65223a22617373697374616e74222c22636f6e74656e74223a2278227d7d5d2c227573616765223a7b2270726f6d70745f746f6b656e73223a31332c22636f6d706c6574696f6e5f746f6b656e73223a322c22746f74616c5f746f6b656e73223a31352c2270726f6d70745f746f6b656e735f64657461696c73223a7b226361636865645f746f6b656e73223a397d2c22636f6d706c6574696f6e5f746f6b656e735f64657461696c73223a7b22726561736f6e696e675f746f6b656e73223a307d7d7d7d2c226572726f72223a6e756c6c7d0a');
INSERT INTO public.file_chunks VALUES ('file-18f6fb4ee1aecffbf6cb1d70d8b79d39', 0, '\x7b226964223a226a6f625f31386636666234656466353632306563396634663833623535376130623566313030303031222c22637573746f6d5f6964223a2232222c22726573706f6e7365223a7b227374617475735f636f6465223a3430302c22726571756573745f6964223a226a6f625f31386636666234656466353632306563396634663833623535376130623566313030303031222c22626f6479223a7b226572726f72223a7b226d657373616765223a226d657373616765733a204669656c64207265717569726564222c2274797065223a22696e76616c69645f726571756573745f6572726f72222c22706172616d223a226d65737361676573222c22636f6465223a22696e76616c69645f72657175657374227d7d7d2c226572726f72223a7b226d657373616765223a226d657373616765733a204669656c64207265717569726564222c2274797065223a22696e76616c69645f726571756573745f6572726f72222c22706172616d223a226d65737361676573222c22636f6465223a22696e76616c69645f72657175657374227d7d0a');
INSERT INTO public.file_chunks VALUES ('file-18f6fb4ee2be61db86a1c1112b63edb5', 0, '\x7b22637573746f6d5f6964223a20226561726c79222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c22655c225d227d5d7d7d0a7b22637573746f6d5f6964223a2022626164222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b7d7d0a7b22637573746f6d5f6964223a202230222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22305c225d227d5d7d7d0a7b22637573746f6d5f6964223a202231222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22315c225d227d5d7d7d0a7b22637573746f6d5f6964223a202232222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22325c225d227d5d7d7d0a7b22637573746f6d5f6964223a202233222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22335c225d227d5d7d7d0a7b22637573746f6d5f6964223a202234222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22345c225d227d5d7d7d0a7b22637573746f6d5f6964223a202235222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22355c225d227d5d7d7d0a7b22637573746f6d5f6964223a202236222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22365c225d227d5d7d7d0a7b22637573746f6d5f6964223a202237222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22375c225d227d5d7d7d0a7b22637573746f6d5f6964223a202238222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22385c225d227d5d7d7d0a7b22637573746f6d5f6964223a202239222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22395c225d227d5d7d7d0a7b22637573746f6d5f6964223a20223130222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c2231305c225d227d5d7d7d0a7b22637573746f6d5f6964223a20223131222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c2231315c225d227d5d7d7d0a7b22637573746f6d5f6964223a20223132222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c2231325c225d227d5d7d7d0a7b22637573746f6d5f6964223a20223133222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c2231335c225d227d5d7d7d0a');
INSERT INTO public.file_chunks VALUES ('file-18f6fb4ee608194a83d9b3bed9ddd570', 0, '\x7b22637573746f6d5f6964223a20226561726c79222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c22655c225d227d5d7d7d0a7b22637573746f6d5f6964223a2022626164222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b7d7d0a7b22637573746f6d5f6964223a202230222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22305c225d227d5d7d7d0a7b22637573746f6d5f6964223a202231222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20227363726970746564222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20225b5c226c5c222c207b5c22776169745c223a205c22726573756d655c227d2c205c22315c225d227d5d7d7d0a');
INSERT INTO public.files VALUES ('file-18f6fb4ede7535517b706649cea588a1', 'ready', '', 'batch', '"input.jsonl"', 233, 1798901417.341415);
INSERT INTO public.files VALUES ('file-18f6fb4ee177ece8184bc78c54f7d981', 'ready', '', 'batch_output', '"batch_18f6fb4edf5620ec9f4f83b557a0b5f1_output.jsonl"', 565, 1798901417.390678);
INSERT INTO public.files VALUES ('file-18f6fb4ee1aecffbf6cb1d70d8b79d39', 'ready', '', 'batch_output', '"batch_18f6fb4edf5620ec9f4f83b557a0b5f1_error.jsonl"', 408, 1798901417.394132);
INSERT INTO public.files VALUES ('file-18f6fb4ee2be61db86a1c1112b63edb5', 'ready', '', 'batch', '"upload"', 2823, 1798901417.412311);
INSERT INTO public.files VALUES ('file-18f6fb4ee608194a83d9b3bed9ddd570', 'ready', '', 'batch', '"upload"', 607, 1798901417.467231);
INSERT INTO public.jobs VALUES ('job_18f6fb4edab30a9960b7bf6e8d9baec8', '', 'chat', 'scripted', 'succeeded', 5, NULL, NULL, NULL, NULL, NULL, NULL, 'inferq.model.scripted', 1, 0, false, 0, NULL, 1798901417.278316, 1798901417.298055, 1798901417.309418, 9069.4, NULL, NULL, '{"a":1}', NULL, '{"id":"job_18f6fb4edab30a9960b7bf6e8d9baec8","object":"chat.completion","created":1798901417,"model":"scripted","choices":[{"index":0,"logprobs":null,"finish_reason":"stop","message":{"role":"assistant","content":"é\u0000🦊"}}],"usage":{"prompt_tokens":24,"completion_tokens":8,"total_tokens":32,"prompt_tokens_details":{"cached_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}');
INSERT INTO public.jobs VALUES ('job_18f6fb4edd505e53b11a950ac1d79b58', '', 'chat', 'scripted', 'failed', 5, NULL, NULL, NULL, NULL, NULL, NULL, 'inferq.model.scripted', 1, 0, false, 0, NULL, 1798901417.321377, 1798901417.327037, 1798901417.331781, NULL, NULL, NULL, NULL, '{"message":"The engine failed: RuntimeError: no","type":"server_error","param":null,"code":"engine_error"}', NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4edf5620ec9f4f83b557a0b5f100001', '', 'chat', '', 'failed', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4edf5620ec9f4f83b557a0b5f1', 1, NULL, 0, 0, false, 0, NULL, 1798901417.35571, NULL, 1798901417.35571, NULL, '"2"', NULL, NULL, '{"message":"messages: Field required","type":"invalid_request_error","param":"messages","code":"invalid_request"}', NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4edf5620ec9f4f83b557a0b5f100000', '', 'chat', 'scripted', 'succeeded', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4edf5620ec9f4f83b557a0b5f1', 0, 'inferq.worker_18f6fb4e752650cc77997579c3e0781b', 1, 0, false, 0, NULL, 1798901417.35571, 1798901417.377157, 1798901417.381047, 5941.9, '"1"', NULL, NULL, NULL, '{"id":"job_18f6fb4edf5620ec9f4f83b557a0b5f100000","object":"chat.completion","created":1798901417,"model":"scripted","choices":[{"index":0,"logprobs":null,"finish_reason":"stop","message":{"role":"assistant","content":"x"}}],"usage":{"prompt_tokens":13,"completion_tokens":2,"total_tokens":15,"prompt_tokens_details":{"cached_tokens":9},"completion_tokens_details":{"reasoning_tokens":0}}}');
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300001', '', 'chat', '', 'failed', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 15, NULL, 0, 0, false, 0, NULL, 1798901417.420493, NULL, 1798901417.420493, NULL, '"bad"', NULL, NULL, '{"message":"messages: Field required","type":"invalid_request_error","param":"messages","code":"invalid_request"}', NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300003', '', 'chat', 'scripted', 'queued', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 12, NULL, 0, 0, false, 0, NULL, 1798901417.420493, NULL, NULL, NULL, '"1"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300005', '', 'chat', 'scripted', 'queued', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 11, NULL, 0, 0, false, 0, NULL, 1798901417.420493, NULL, NULL, NULL, '"3"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300007', '', 'chat', 'scripted', 'queued', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 14, NULL, 0, 0, false, 0, NULL, 1798901417.420493, NULL, NULL, NULL, '"5"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300009', '', 'chat', 'scripted', 'queued', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 13, NULL, 0, 0, false, 0, NULL, 1798901417.420493, NULL, NULL, NULL, '"7"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000b', '', 'chat', 'scripted', 'queued', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 10, NULL, 0, 0, false, 0, NULL, 1798901417.420493, NULL, NULL, NULL, '"9"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000d', '', 'chat', 'scripted', 'queued', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 8, NULL, 0, 0, false, 0, NULL, 1798901417.420493, NULL, NULL, NULL, '"11"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000f', '', 'chat', 'scripted', 'queued', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 9, NULL, 0, 0, false, 0, NULL, 1798901417.420493, NULL, NULL, NULL, '"13"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300000', '', 'chat', 'scripted', 'succeeded', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 0, 'inferq.worker_18f6fb4e752650cc77997579c3e0781b', 1, 0, false, 0, NULL, 1798901417.420493, 1798901417.439416, 1798901417.445705, 3838.4, '"early"', NULL, NULL, NULL, '{"id":"job_18f6fb4ee32725ccf128daa84f283a6300000","object":"chat.completion","created":1798901417,"model":"scripted","choices":[{"index":0,"logprobs":null,"finish_reason":"stop","message":{"role":"assistant","content":"e"}}],"usage":{"prompt_tokens":13,"completion_tokens":2,"total_tokens":15,"prompt_tokens_details":{"cached_tokens":9},"completion_tokens_details":{"reasoning_tokens":0}}}');
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300002', '', 'chat', 'scripted', 'running', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 5, 'inferq.worker_18f6fb4e752650cc77997579c3e0781b', 1, 0, false, 0, 1798901425.090887, 1798901417.420493, 1798901417.443729, NULL, NULL, '"0"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300004', '', 'chat', 'scripted', 'running', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 4, 'inferq.worker_18f6fb4e752650cc77997579c3e0781b', 1, 0, false, 0, 1798901425.090887, 1798901417.420493, 1798901417.443729, NULL, NULL, '"2"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300006', '', 'chat', 'scripted', 'running', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 7, 'inferq.worker_18f6fb4e752650cc77997579c3e0781b', 1, 0, false, 0, 1798901425.090887, 1798901417.420493, 1798901417.443729, NULL, NULL, '"4"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300008', '', 'chat', 'scripted', 'running', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 6, 'inferq.worker_18f6fb4e752650cc77997579c3e0781b', 1, 0, false, 0, 1798901425.090887, 1798901417.420493, 1798901417.443729, NULL, NULL, '"6"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000a', '', 'chat', 'scripted', 'running', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 1, 'inferq.worker_18f6fb4e752650cc77997579c3e0781b', 1, 0, false, 0, 1798901425.090887, 1798901417.420493, 1798901417.439416, NULL, NULL, '"8"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000c', '', 'chat', 'scripted', 'running', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 2, 'inferq.worker_18f6fb4e752650cc77997579c3e0781b', 1, 0, false, 0, 1798901425.090887, 1798901417.420493, 1798901417.439416, NULL, NULL, '"10"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000e', '', 'chat', 'scripted', 'running', 10, NULL, NULL, NULL, NULL, 'batch_18f6fb4ee32725ccf128daa84f283a63', 3, 'inferq.worker_18f6fb4e752650cc77997579c3e0781b', 1, 0, false, 0, 1798901425.090887, 1798901417.420493, 1798901417.439416, NULL, NULL, '"12"', NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4ee4fbe8bf61ee91d7156d9c18', '', 'chat', 'scripted', 'running', 5, NULL, NULL, NULL, NULL, NULL, NULL, 'inferq.model.scripted', 1, 0, false, 0, 1798901425.090887, 1798901417.44957, 1798901417.454809, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f6fb4f7caad1b523d43de082701744', '', 'chat', 'scripted', 'queued', 5, NULL, NULL, NULL, NULL, NULL, NULL, 'inferq.model.scripted', 0, 0, false, 0, NULL, 1798901419.994734, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.model_orders VALUES ('idle', false, 1798901417.165354);
INSERT INTO public.requests VALUES ('job_18f6fb4edab30a9960b7bf6e8d9baec8', '{"model":"scripted","messages":[{"role":"user","content":"[\"é\\u0000🦊\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4edd505e53b11a950ac1d79b58', '{"model":"scripted","messages":[{"role":"user","content":"[{\"raise\": \"no\"}]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4edf5620ec9f4f83b557a0b5f100000', '{"model":"scripted","messages":[{"role":"user","content":"[\"x\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300000', '{"model":"scripted","messages":[{"role":"user","content":"[\"e\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300002', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"0\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300003', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"1\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300004', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"2\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300005', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"3\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300006', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"4\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300007', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"5\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300008', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"6\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a6300009', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"7\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000a', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"8\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000b', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"9\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000c', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"10\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000d', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"11\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000e', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"12\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee32725ccf128daa84f283a630000f', '{"model":"scripted","messages":[{"role":"user","content":"[\"l\", {\"wait\": \"resume\"}, \"13\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4ee4fbe8bf61ee91d7156d9c18', '{"model":"scripted","messages":[{"role":"user","content":"[\"a\", {\"wait\": \"resume\"}, \"b\"]"}]}');
INSERT INTO public.requests VALUES ('job_18f6fb4f7caad1b523d43de082701744', '{"model":"scripted","messages":[{"role":"user","content":"[\"queued\"]"}]}');
INSERT INTO public.workers VALUES ('worker_18f6fb4e752650cc77997579c3e0781b', 'scripted', 'ready', 8, 1798901417.084581, 1798901425.089515, '{"host":"old-host","pid":11514,"device":"cpu","cpus":[0,1],"error":null,"jobs":8,"memory_bytes":125562880,"threads":1,"kinds":["chat","completion"]}');
INSERT INTO public.workers VALUES ('supervisor_18f6fb4e723ec67ad2e1a9026d20f624', 'scripted', 'loaded', 0, 1798901415.579329, 1798901425.304506, '{"kinds":["chat","completion"],"device":"cpu","memory_bytes":125562880,"resident":true,"ordered_at":0,"error":null}');
INSERT INTO public.workers VALUES ('supervisor_18f6fb4e723f2a8221feb002c7698245', 'idle', 'unloaded', 0, 1798901415.580442, 1798901425.304979, '{"resident":false,"ordered_at":1798901417.165354,"error":null}');
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.counters
    ADD CONSTRAINT counters_pkey PRIMARY KEY (model, name);
ALTER TABLE ONLY public.event_logs
    ADD CONSTRAINT event_logs_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY public.file_chunks
    ADD CONSTRAINT file_chunks_pkey PRIMARY KEY (file_id, number);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT files_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.images
    ADD CONSTRAINT images_pkey PRIMARY KEY (job_id, number);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.model_orders
    ADD CONSTRAINT model_orders_pkey PRIMARY KEY (model);
ALTER TABLE ONLY public.requests
    ADD CONSTRAINT requests_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY public.webhook_secrets
    ADD CONSTRAINT webhook_secrets_pkey PRIMARY KEY (owner);
ALTER TABLE ONLY public.webhooks
    ADD CONSTRAINT webhooks_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX batches_by_owner ON public.batches USING btree (owner, id);
CREATE INDEX batches_by_status ON public.batches USING btree (status);
CREATE INDEX files_by_state ON public.files USING btree (state, owner, id);
CREATE INDEX jobs_by_answer_key ON public.jobs USING btree (answer_key);
CREATE INDEX jobs_by_batch ON public.jobs USING btree (batch_id, id);
CREATE UNIQUE INDEX jobs_by_idempotency_key ON public.jobs USING btree (idempotency_key, owner);
CREATE INDEX jobs_by_kind ON public.jobs USING btree (owner, kind, id);
CREATE INDEX jobs_by_model ON public.jobs USING btree (owner, model, id);
CREATE INDEX jobs_by_owner ON public.jobs USING btree (owner, id);
CREATE INDEX jobs_by_queue ON public.jobs USING btree (status, queue, priority, id);
CREATE INDEX jobs_by_rank ON public.jobs USING btree (status, queue, batch_id, model, rank);
CREATE INDEX jobs_by_status ON public.jobs USING btree (status, owner, id);
CREATE INDEX webhooks_by_due_at ON public.webhooks USING btree (due_at);
