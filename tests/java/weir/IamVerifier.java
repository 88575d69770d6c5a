package weir;

import module java.base;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.kafka.common.errors.SaslAuthenticationException;
import software.amazon.awssdk.auth.credentials.AwsSessionCredentials;
import software.amazon.awssdk.http.SdkHttpFullRequest;
import software.amazon.awssdk.http.SdkHttpMethod;
import software.amazon.awssdk.regions.Region;

/** Verifies an IAM login by recomputing its signature with the AWS SDK and the secret that STS issued. */
final class IamVerifier {
    static final ObjectMapper JSON = new ObjectMapper();

    private static final DateTimeFormatter AMZ_DATE =
            DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmss'Z'").withZone(ZoneOffset.UTC);
    /** MSK's own threshold is not public. Kafka allows one re-authentication a second. */
    private static final long MIN_SESSION_MS = 1000;
    private static final long CLOCK_SKEW_SECONDS = 300;

    /** Timestamps of the logins in the last second, on all listeners. */
    private static final ArrayDeque<Long> RECENT_LOGINS_MS = new ArrayDeque<>();

    private final String mechanism;
    private final String region;
    private final Path issuedFile;
    private final Path loginsFile;
    private final int connectsPerSecond;

    record Session(String arn, long expiresMs, String requestId) {}

    IamVerifier(String mechanism, Map<String, ?> configs) {
        this.mechanism = mechanism;
        region = (String) configs.get("weir.iam.region");
        issuedFile = Path.of((String) configs.get("weir.iam.issued"));
        loginsFile = Path.of((String) configs.get("weir.iam.logins"));
        Object limit = configs.get("weir.iam.connects.per.second");
        connectsPerSecond = limit == null ? Integer.MAX_VALUE : Integer.parseInt((String) limit);
    }

    /** The host that every OAUTHBEARER token is signed for. */
    String getRegionalHost() {
        return "kafka." + region + ".amazonaws.com";
    }

    /**
     * Records the login, and throws if it is rejected.
     *
     * @param claims the host and the query's parameters, by lower-case name; empty if unreadable
     * @param requiredHost null to accept any
     */
    Session verify(Map<String, String> claims, String requiredHost) {
        String accessKey = claims.getOrDefault("x-amz-credential", "").split("/", 2)[0];
        String requestId = UUID.randomUUID().toString();
        try {
            JsonNode key = findCredentials(accessKey);
            String loginError =
                    tryAcquireConnectPermit() ? findLoginError(claims, requiredHost, key) : "Too many connects";
            Map<String, Object> login = new HashMap<>();
            login.put("at_ms", System.currentTimeMillis());
            login.put("mechanism", mechanism);
            login.put("host", claims.getOrDefault("host", ""));
            login.put("access_key", accessKey);
            login.put("arn", key == null ? null : key.get("arn"));
            login.put("error", loginError);
            Files.writeString(loginsFile, JSON.writeValueAsString(login) + "\n", StandardOpenOption.APPEND);
            if (loginError != null) {
                // Kafka passes on the text of this exception, and replaces that of a SaslException.
                throw new SaslAuthenticationException("[" + requestId + "]: " + loginError);
            }
            return new Session(key.get("arn").asText(), key.get("expires_ms").asLong(), requestId);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private boolean tryAcquireConnectPermit() {
        synchronized (RECENT_LOGINS_MS) {
            long nowMs = System.currentTimeMillis();
            RECENT_LOGINS_MS.removeIf(atMs -> atMs <= nowMs - 1000);
            return RECENT_LOGINS_MS.size() < connectsPerSecond && RECENT_LOGINS_MS.add(nowMs);
        }
    }

    private JsonNode findCredentials(String accessKey) throws IOException {
        String text = Files.readString(issuedFile);
        // The last line may be incomplete.
        for (String line : text.substring(0, text.lastIndexOf('\n') + 1).lines().toList()) {
            JsonNode key = JSON.readTree(line);
            if (key.get("access_key").asText().equals(accessKey)) {
                return key;
            }
        }
        return null;
    }

    /** Returns the error message that MSK is reported to give, or null if the login is valid. */
    private String findLoginError(Map<String, String> claims, String requiredHost, JsonNode key) {
        String host = claims.get("host");
        Instant signedAt;
        Instant expiresAt;
        try {
            signedAt = Instant.from(AMZ_DATE.parse(claims.getOrDefault("x-amz-date", "")));
            expiresAt = signedAt.plusSeconds(Integer.parseInt(claims.get("x-amz-expires")));
        } catch (DateTimeException | NumberFormatException _) {
            return "Invalid authentication payload";
        }
        if (host == null) {
            return "Invalid authentication payload";
        }
        if (requiredHost != null && !requiredHost.equals(host)) {
            return "Hostname verification failed";
        }
        Instant now = Instant.now();
        boolean isCurrent = now.isBefore(expiresAt) && signedAt.isBefore(now.plusSeconds(CLOCK_SKEW_SECONDS));
        if (key == null || !isCurrent) {
            return "Access denied";
        }
        if (!claims.entrySet().containsAll(presignRequest(host, signedAt, expiresAt, key).entrySet())) {
            return "Access denied";
        }
        long remainingMs = key.get("expires_ms").asLong() - now.toEpochMilli();
        if (remainingMs <= 0) {
            return "Access denied";
        }
        return remainingMs < MIN_SESSION_MS ? "Session too short" : null;
    }

    // The signer that aws-msk-iam-auth itself uses.
    @SuppressWarnings("deprecation")
    private Map<String, String> presignRequest(String host, Instant signedAt, Instant expiresAt, JsonNode key) {
        SdkHttpFullRequest request = SdkHttpFullRequest.builder()
                .method(SdkHttpMethod.GET)
                .protocol("https")
                .host(host)
                .appendRawQueryParameter("Action", "kafka-cluster:Connect")
                .build();
        var params = software.amazon.awssdk.auth.signer.params.Aws4PresignerParams.builder()
                .awsCredentials(AwsSessionCredentials.create(
                        key.get("access_key").asText(),
                        key.get("secret_key").asText(),
                        key.get("session_token").asText()))
                .signingClockOverride(Clock.fixed(signedAt, ZoneOffset.UTC))
                .expirationTime(expiresAt)
                .signingRegion(Region.of(region))
                .signingName("kafka-cluster")
                .build();
        Map<String, List<String>> query = software.amazon.awssdk.auth.signer.Aws4Signer.create()
                .presign(request, params)
                .rawQueryParameters();
        Map<String, String> expected = new HashMap<>();
        query.forEach((name, values) -> expected.put(name.toLowerCase(Locale.ROOT), values.getFirst()));
        return expected;
    }
}
