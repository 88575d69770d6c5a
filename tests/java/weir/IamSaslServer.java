package weir;

import module java.base;
import com.fasterxml.jackson.core.type.TypeReference;
import javax.security.sasl.SaslException;
import javax.security.sasl.SaslServer;
import javax.security.sasl.SaslServerFactory;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.authenticator.SaslInternalConfigs;

/** The server side of AWS_MSK_IAM: one JSON request and one JSON response. */
public final class IamSaslServer implements SaslServer {
    private static final String MECHANISM = "AWS_MSK_IAM";
    private static final String VERSION = "2020_10_22";

    private final Handler handler;
    private IamVerifier.Session session;

    private IamSaslServer(Handler handler) {
        this.handler = handler;
    }

    @Override
    public byte[] evaluateResponse(byte[] payload) throws SaslException {
        session = handler.verifier.verify(parseClaims(payload), handler.requiredHost);
        try {
            return IamVerifier.JSON.writeValueAsBytes(Map.of("version", VERSION, "request-id", session.requestId()));
        } catch (IOException error) {
            throw new SaslException("cannot encode the response", error);
        }
    }

    /** The last of duplicate fields wins: a proxy must not rely on the broker to reject duplicates. */
    private static Map<String, String> parseClaims(byte[] payload) {
        try {
            Map<String, String> claims = IamVerifier.JSON.readValue(payload, new TypeReference<>() {});
            boolean isValid = claims != null && VERSION.equals(claims.get("version")) && !claims.containsValue(null);
            return isValid ? claims : Map.of();
        } catch (IOException _) {
            return Map.of();
        }
    }

    @Override
    public String getMechanismName() {
        return MECHANISM;
    }

    @Override
    public boolean isComplete() {
        return session != null;
    }

    @Override
    public String getAuthorizationID() {
        return session.arn();
    }

    @Override
    public Object getNegotiatedProperty(String name) {
        boolean isLifetime = name.equals(SaslInternalConfigs.CREDENTIAL_LIFETIME_MS_SASL_NEGOTIATED_PROPERTY_KEY);
        return isLifetime ? session.expiresMs() : null;
    }

    @Override
    public byte[] unwrap(byte[] incoming, int offset, int length) {
        throw new IllegalStateException("no security layer");
    }

    @Override
    public byte[] wrap(byte[] outgoing, int offset, int length) {
        throw new IllegalStateException("no security layer");
    }

    @Override
    public void dispose() {}

    /** Holds one listener's settings. The JAAS option {@code host} makes the host check strict. */
    public static final class Handler implements AuthenticateCallbackHandler {
        private IamVerifier verifier;
        private String requiredHost;

        @Override
        public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> jaas) {
            verifier = new IamVerifier(mechanism, configs);
            requiredHost = (String) jaas.getFirst().getOptions().get("host");
            Security.addProvider(new IamProvider());
        }

        @Override
        public void handle(Callback[] callbacks) {}

        @Override
        public void close() {}
    }

    public static final class Factory implements SaslServerFactory {
        @Override
        public SaslServer createSaslServer(
                String mechanism, String protocol, String serverName, Map<String, ?> props, CallbackHandler handler) {
            return new IamSaslServer((Handler) handler);
        }

        @Override
        public String[] getMechanismNames(Map<String, ?> props) {
            return new String[] {MECHANISM};
        }
    }

    private static final class IamProvider extends Provider {
        private static final long serialVersionUID = 1;

        IamProvider() {
            super("weir", "1", "AWS_MSK_IAM for tests");
            put("SaslServerFactory." + MECHANISM, Factory.class.getName());
        }
    }
}
