BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE api_keys (
	id TEXT NOT NULL,
	name TEXT NOT NULL,
	digest TEXT NOT NULL,
	admin BOOLEAN NOT NULL,
	created_at DOUBLE NOT NULL,
	revoked_at DOUBLE,
	PRIMARY KEY (id)
);
INSERT INTO "api_keys" VALUES('key_18f6e011e5cdd9372974f41fcdb58b03','first','f7295330f48f033deefdb1e2656cff3e567b605d129d26749aa0a09a3e32d65e',0,1798871468.656,NULL);
CREATE TABLE batches (
	id TEXT NOT NULL,
	status TEXT NOT NULL,
	owner TEXT NOT NULL,
	webhook_url JSON,
	endpoint TEXT NOT NULL,
	completion_window TEXT NOT NULL,
	input_file_id TEXT NOT NULL,
	output_file_id TEXT,
	error_file_id TEXT,
	total BIGINT NOT NULL,
	succeeded BIGINT NOT NULL,
	failed BIGINT NOT NULL,
	cancelled BIGINT NOT NULL,
	input_tokens BIGINT NOT NULL,
	cached_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	reasoning_tokens BIGINT NOT NULL,
	created_at DOUBLE NOT NULL,
	fed_at DOUBLE NOT NULL,
	in_progress_at DOUBLE,
	finalizing_at DOUBLE,
	completed_at DOUBLE,
	failed_at DOUBLE,
	cancelling_at DOUBLE,
	cancelled_at DOUBLE,
	metadata JSON,
	errors JSON,
	PRIMARY KEY (id)
);
INSERT INTO "batches" VALUES('batch_18f6e0131a3f56796051aecb5c7ab009','completed','key_18f6e011e5cdd9372974f41fcdb58b03',NULL,'/v1/chat/completions','24h','file-18f6e013186a1ae3c4b423212dcca234','file-18f6e0131c204f33118a5d6624e5713d','file-18f6e0131c54abfda6ab7bb5bacda47e',2,1,1,0,15,9,4,0,1798871473.831,1798871473.845,1798871473.843,1798871473.856,1798871473.874,NULL,NULL,NULL,'{"night":"1"}',NULL);
CREATE TABLE counters (
	model TEXT NOT NULL,
	name TEXT NOT NULL,
	total DOUBLE NOT NULL,
	PRIMARY KEY (model, name)
);
INSERT INTO "counters" VALUES('scripted','succeeded',3.0);
INSERT INTO "counters" VALUES('scripted','input_tokens',65.0);
INSERT INTO "counters" VALUES('scripted','output_tokens',35.0);
INSERT INTO "counters" VALUES('scripted','reasoning_tokens',11.0);
INSERT INTO "counters" VALUES('scripted','rate_sum',45174.5);
INSERT INTO "counters" VALUES('scripted','rate_count',3.0);
INSERT INTO "counters" VALUES('scripted','first_token:1',1.0);
INSERT INTO "counters" VALUES('scripted','first_token_sum',6.65042993141469196416e-02);
INSERT INTO "counters" VALUES('scripted','first_token:0',1.0);
INSERT INTO "counters" VALUES('scripted','failed',1.0);
INSERT INTO "counters" VALUES('scripted','error:engine_error',1.0);
INSERT INTO "counters" VALUES('scripted','cached_tokens',9.0);
INSERT INTO "counters" VALUES('scripted','cancelled',1.0);
CREATE TABLE event_logs (
	job_id TEXT NOT NULL,
	events JSON NOT NULL,
	PRIMARY KEY (job_id)
);
INSERT INTO "event_logs" VALUES('job_18f6e0130f110597989d6ffe8419b417','[{"fingerprint":"a90fed0c38cc1c2980250f253634247dd2076f19fc0cc73d2c848f713268fcc3","inherits":{}},{"reasoning_content":"h"},{"reasoning_content":"m"},{"content":"é"},{"content":"\u2028"},{"content":"🦊"}]');
INSERT INTO "event_logs" VALUES('job_18f6e013142524582700d4c80fa4288e','[{"fingerprint":"56a4b5158de2fdb0bf355f2ab536d54716ee521c9c4bf2c62b59ac7d05476d5f","inherits":{}},{"content":"r"},{"content":"a"},{"content":"w"}]');
CREATE TABLE file_chunks (
	file_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (file_id, number)
);
INSERT INTO "file_chunks" VALUES('file-18f6e013186a1ae3c4b423212dcca234',0,X'7B22637573746F6D5F6964223A202261222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A20227363726970746564222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A20225B5C227965735C225D227D5D7D7D0A7B22637573746F6D5F6964223A202262222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B7D7D0A');
INSERT INTO "file_chunks" VALUES('file-18f6e0131c204f33118a5d6624e5713d',0,X'7B226964223A226A6F625F31386636653031333161336635363739363035316165636235633761623030393030303030222C22637573746F6D5F6964223A2261222C22726573706F6E7365223A7B227374617475735F636F6465223A3230302C22726571756573745F6964223A226A6F625F31386636653031333161336635363739363035316165636235633761623030393030303030222C22626F6479223A7B226964223A226A6F625F31386636653031333161336635363739363035316165636235633761623030393030303030222C226F626A656374223A22636861742E636F6D706C6574696F6E222C2263726561746564223A313739383837313437332C226D6F64656C223A227363726970746564222C2263686F69636573223A5B7B22696E646578223A302C226C6F6770726F6273223A6E756C6C2C2266696E6973685F726561736F6E223A2273746F70222C226D657373616765223A7B22726F6C65223A22617373697374616E74222C22636F6E74656E74223A22796573227D7D5D2C227573616765223A7B2270726F6D70745F746F6B656E73223A31352C22636F6D706C6574696F6E5F746F6B656E73223A342C22746F74616C5F746F6B656E73223A31392C2270726F6D70745F746F6B656E735F64657461696C73223A7B226361636865645F746F6B656E73223A397D2C22636F6D706C6574696F6E5F746F6B656E735F64657461696C73223A7B22726561736F6E696E675F746F6B656E73223A307D7D7D7D2C226572726F72223A6E756C6C7D0A');
INSERT INTO "file_chunks" VALUES('file-18f6e0131c54abfda6ab7bb5bacda47e',0,X'7B226964223A226A6F625F31386636653031333161336635363739363035316165636235633761623030393030303031222C22637573746F6D5F6964223A2262222C22726573706F6E7365223A7B227374617475735F636F6465223A3430302C22726571756573745F6964223A226A6F625F31386636653031333161336635363739363035316165636235633761623030393030303031222C22626F6479223A7B226572726F72223A7B226D657373616765223A226D657373616765733A204669656C64207265717569726564222C2274797065223A22696E76616C69645F726571756573745F6572726F72222C22706172616D223A226D65737361676573222C22636F6465223A22696E76616C69645F72657175657374227D7D7D2C226572726F72223A7B226D657373616765223A226D657373616765733A204669656C64207265717569726564222C2274797065223A22696E76616C69645F726571756573745F6572726F72222C22706172616D223A226D65737361676573222C22636F6465223A22696E76616C69645F72657175657374227D7D0A');
CREATE TABLE files (
	id TEXT NOT NULL,
	state TEXT NOT NULL,
	owner TEXT NOT NULL,
	purpose TEXT NOT NULL,
	filename JSON NOT NULL,
	bytes BIGINT NOT NULL,
	created_at DOUBLE NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "files" VALUES('file-18f6e013186a1ae3c4b423212dcca234','ready','key_18f6e011e5cdd9372974f41fcdb58b03','batch','"input.jsonl"',235,1798871473.8);
INSERT INTO "files" VALUES('file-18f6e0131c204f33118a5d6624e5713d','ready','key_18f6e011e5cdd9372974f41fcdb58b03','batch_output','"batch_18f6e0131a3f56796051aecb5c7ab009_output.jsonl"',567,1798871473.862);
INSERT INTO "files" VALUES('file-18f6e0131c54abfda6ab7bb5bacda47e','ready','key_18f6e011e5cdd9372974f41fcdb58b03','batch_output','"batch_18f6e0131a3f56796051aecb5c7ab009_error.jsonl"',408,1798871473.865);
CREATE TABLE images (
	job_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	png BLOB NOT NULL,
	PRIMARY KEY (job_id, number)
);
CREATE TABLE jobs (
	id TEXT NOT NULL,
	owner TEXT NOT NULL,
	kind TEXT NOT NULL,
	model TEXT NOT NULL,
	status TEXT NOT NULL,
	priority INTEGER NOT NULL,
	timeout_s DOUBLE,
	idempotency_key TEXT,
	fingerprint TEXT,
	answer_key TEXT,
	batch_id TEXT,
	rank INTEGER,
	queue TEXT,
	attempts INTEGER NOT NULL,
	lost_leases INTEGER NOT NULL,
	on_trial BOOLEAN NOT NULL,
	crashes INTEGER NOT NULL,
	lease_expires_at DOUBLE,
	created_at DOUBLE NOT NULL,
	started_at DOUBLE,
	finished_at DOUBLE,
	tokens_per_second DOUBLE,
	custom_id JSON,
	webhook_url JSON,
	metadata JSON,
	error JSON,
	result JSON,
	PRIMARY KEY (id)
);
INSERT INTO "jobs" VALUES('job_18f6e0130f110597989d6ffe8419b417','key_18f6e011e5cdd9372974f41fcdb58b03','chat','scripted','succeeded',2,60.0,NULL,NULL,NULL,NULL,NULL,'inferq.model.scripted',1,0,0,0,NULL,1798871473.644,1798871473.68,1798871473.715,19519.3,NULL,NULL,'{"row":1}',NULL,'{"id":"job_18f6e0130f110597989d6ffe8419b417","object":"chat.completion","created":1798871473,"model":"scripted","choices":[{"index":0,"logprobs":null,"finish_reason":"stop","message":{"role":"assistant","content":"é\u2028🦊","reasoning_content":"hm"}}],"usage":{"prompt_tokens":42,"completion_tokens":27,"total_tokens":69,"prompt_tokens_details":{"cached_tokens":0},"completion_tokens_details":{"reasoning_tokens":11}}}');
INSERT INTO "jobs" VALUES('job_18f6e013142524582700d4c80fa4288e','key_18f6e011e5cdd9372974f41fcdb58b03','completion','scripted','succeeded',5,NULL,NULL,NULL,NULL,NULL,NULL,'inferq.model.scripted',1,0,0,0,NULL,1798871473.733,1798871473.739,1798871473.748,11984.6,NULL,NULL,NULL,NULL,'{"id":"job_18f6e013142524582700d4c80fa4288e","object":"text_completion","created":1798871473,"model":"scripted","choices":[{"index":0,"logprobs":null,"finish_reason":"stop","text":"raw"}],"usage":{"prompt_tokens":8,"completion_tokens":4,"total_tokens":12,"prompt_tokens_details":{"cached_tokens":0},"completion_tokens_details":{"reasoning_tokens":0}}}');
INSERT INTO "jobs" VALUES('job_18f6e013160ea305d01c2b9a3c852484','key_18f6e011e5cdd9372974f41fcdb58b03','chat','scripted','failed',5,NULL,NULL,NULL,NULL,NULL,NULL,'inferq.model.scripted',1,0,0,0,NULL,1798871473.76,1798871473.766,1798871473.768,NULL,NULL,NULL,NULL,'{"message":"The engine failed: RuntimeError: no","type":"server_error","param":null,"code":"engine_error"}',NULL);
INSERT INTO "jobs" VALUES('job_18f6e0131a3f56796051aecb5c7ab00900000','key_18f6e011e5cdd9372974f41fcdb58b03','chat','scripted','succeeded',10,NULL,NULL,NULL,NULL,'batch_18f6e0131a3f56796051aecb5c7ab009',1,'inferq.worker_18f6e01250cd58c5756e563fcfe20015',1,0,0,0,NULL,1798871473.831,1798871473.847,1798871473.849,13670.6,'"a"',NULL,NULL,NULL,'{"id":"job_18f6e0131a3f56796051aecb5c7ab00900000","object":"chat.completion","created":1798871473,"model":"scripted","choices":[{"index":0,"logprobs":null,"finish_reason":"stop","message":{"role":"assistant","content":"yes"}}],"usage":{"prompt_tokens":15,"completion_tokens":4,"total_tokens":19,"prompt_tokens_details":{"cached_tokens":9},"completion_tokens_details":{"reasoning_tokens":0}}}');
INSERT INTO "jobs" VALUES('job_18f6e0131a3f56796051aecb5c7ab00900001','key_18f6e011e5cdd9372974f41fcdb58b03','chat','','failed',10,NULL,NULL,NULL,NULL,'batch_18f6e0131a3f56796051aecb5c7ab009',0,NULL,0,0,0,0,NULL,1798871473.831,NULL,1798871473.831,NULL,'"b"',NULL,NULL,'{"message":"messages: Field required","type":"invalid_request_error","param":"messages","code":"invalid_request"}',NULL);
INSERT INTO "jobs" VALUES('job_18f6e0131ed3873683fe0ba760c09c0d','key_18f6e011e5cdd9372974f41fcdb58b03','chat','scripted','cancelled',5,NULL,NULL,NULL,NULL,NULL,NULL,'inferq.model.scripted',0,0,0,0,NULL,1798871473.91,NULL,1798871473.913,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES('job_18f6e01324b6789432694cb4a3555024','key_18f6e011e5cdd9372974f41fcdb58b03','chat','scripted','running',5,NULL,NULL,NULL,NULL,NULL,NULL,'inferq.model.scripted',1,0,0,0,1798871480.014,1798871474.006,1798871474.014,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES('job_18f6e01325fb226308681c2b41f61147','key_18f6e011e5cdd9372974f41fcdb58b03','chat','scripted','running',5,NULL,NULL,NULL,NULL,NULL,NULL,'inferq.model.scripted',1,0,0,0,1798871480.046,1798871474.027,1798871474.046,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE model_orders (
	model TEXT NOT NULL,
	load BOOLEAN NOT NULL,
	ordered_at DOUBLE NOT NULL,
	PRIMARY KEY (model)
);
CREATE TABLE requests (
	job_id TEXT NOT NULL,
	body JSON NOT NULL,
	PRIMARY KEY (job_id)
);
INSERT INTO "requests" VALUES('job_18f6e0130f110597989d6ffe8419b417','{"model":"scripted","messages":[{"role":"user","content":"[\"<think>hm</think>\", \"é\u2028🦊\"]"}]}');
INSERT INTO "requests" VALUES('job_18f6e013142524582700d4c80fa4288e','{"prompt":"[\"raw\"]<|answer|>"}');
INSERT INTO "requests" VALUES('job_18f6e013160ea305d01c2b9a3c852484','{"model":"scripted","messages":[{"role":"user","content":"[{\"raise\": \"no\"}]"}]}');
INSERT INTO "requests" VALUES('job_18f6e0131a3f56796051aecb5c7ab00900000','{"model":"scripted","messages":[{"role":"user","content":"[\"yes\"]"}]}');
INSERT INTO "requests" VALUES('job_18f6e0131ed3873683fe0ba760c09c0d','{"model":"scripted","messages":[{"role":"user","content":"[{\"wait\": \"gate-that-never-comes\"}]"}]}');
INSERT INTO "requests" VALUES('job_18f6e01324b6789432694cb4a3555024','{"model":"scripted","messages":[{"role":"user","content":"[\"la\", {\"wait\": \"resume\"}, \"ter\"]"}]}');
INSERT INTO "requests" VALUES('job_18f6e01325fb226308681c2b41f61147','{"model":"scripted","messages":[{"role":"user","content":"[\"later\"]"}]}');
CREATE TABLE webhook_secrets (
	owner TEXT NOT NULL,
	secret TEXT NOT NULL,
	PRIMARY KEY (owner)
);
CREATE TABLE webhooks (
	id TEXT NOT NULL,
	owner TEXT NOT NULL,
	url JSON NOT NULL,
	event TEXT NOT NULL,
	subject_id TEXT NOT NULL,
	tries INTEGER NOT NULL,
	created_at DOUBLE NOT NULL,
	due_at DOUBLE NOT NULL,
	PRIMARY KEY (id)
);
CREATE TABLE workers (
	id TEXT NOT NULL,
	model TEXT NOT NULL,
	state TEXT NOT NULL,
	capacity INTEGER NOT NULL,
	started_at DOUBLE NOT NULL,
	expires_at DOUBLE NOT NULL,
	details JSON NOT NULL,
	PRIMARY KEY (id)
);
CREATE INDEX batches_by_owner ON batches (owner, id);
CREATE INDEX batches_by_status ON batches (status);
CREATE INDEX files_by_state ON files (state, owner, id);
CREATE INDEX jobs_by_answer_key ON jobs (answer_key);
CREATE INDEX jobs_by_batch ON jobs (batch_id, id);
CREATE UNIQUE INDEX jobs_by_idempotency_key ON jobs (idempotency_key, owner);
CREATE INDEX jobs_by_kind ON jobs (owner, kind, id);
CREATE INDEX jobs_by_model ON jobs (owner, model, id);
CREATE INDEX jobs_by_owner ON jobs (owner, id);
CREATE INDEX jobs_by_queue ON jobs (status, queue, priority, id);
CREATE INDEX jobs_by_rank ON jobs (status, queue, batch_id, model, rank);
CREATE INDEX jobs_by_status ON jobs (status, owner, id);
CREATE INDEX webhooks_by_due_at ON webhooks (due_at);
COMMIT;
